"""The base class of the data models."""

from pydantic import BaseModel


class Model(BaseModel, defer_build=True):
    """Its validator is built on first use. A command or an agent imports far more models than it uses."""
