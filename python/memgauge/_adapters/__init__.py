"""All that depends on the private parts of torch, on a backend or on a framework."""
