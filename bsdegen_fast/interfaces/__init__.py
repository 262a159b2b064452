"""The protocols that operations require of a backend. mypy checks each backend's modules against them."""
