"""The types of the federated language."""
