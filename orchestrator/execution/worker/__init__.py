"""The processes that run the frameworks and users' code."""
