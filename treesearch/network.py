"""What a guest may reach. With no `Network` at all, it reaches nothing."""

from pydantic import Field

from treesearch.fields import Name, Request


class Network(Request):
    """The internet, less `deny`, plus `allow`. Private ranges, the host and other guests are closed unless allowed."""

    allow: list[Name] = Field(default_factory=list, max_length=1000, description="Addresses, ranges or host names.")
    deny: list[Name] = Field(default_factory=list, max_length=1000, description="`allow` wins over it.")
