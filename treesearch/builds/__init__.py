"""Making templates: from images, from steps and from nodes. `manager` is the way in, and `plan` has a build's input."""
