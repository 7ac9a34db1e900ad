"""Reads the containers that formats are made of, without the frameworks that wrote them."""
