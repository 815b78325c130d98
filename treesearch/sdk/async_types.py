"""Names for annotating what `AsyncClient` gives. They differ only to a type checker, which reads async_types.pyi."""

from treesearch.sdk.node import Node
from treesearch.sdk.sandbox import Sandbox
from treesearch.sdk.tree import Tree

AsyncNode, AsyncSandbox, AsyncTree = Node, Sandbox, Tree
