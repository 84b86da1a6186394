"""The init for Terraform and OpenTofu runners."""

__version__ = "0.2.0"
