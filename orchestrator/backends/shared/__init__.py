"""What several back ends have in common. It imports no framework until one is needed."""
