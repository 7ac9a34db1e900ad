"""What is evaluated next, and when."""
