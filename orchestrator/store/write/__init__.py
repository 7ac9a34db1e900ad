"""The operations that change the database, each with the reads that belong to it."""
