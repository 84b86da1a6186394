"""The init for Terraform and OpenTofu runners."""

__version__ = "0.1.0"
