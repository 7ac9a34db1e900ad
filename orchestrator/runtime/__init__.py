"""What back ends and evaluations share inside a worker."""
