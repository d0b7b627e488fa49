"""The built-in rewards. Each is a class, whose fields are its options."""
