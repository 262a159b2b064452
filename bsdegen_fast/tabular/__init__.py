"""Tables. Only this package imports the libraries of the extra `tables`, and only when a table needs them."""
