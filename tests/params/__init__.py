"""The parameter registry, MTU selection and backoff."""
