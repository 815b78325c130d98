"""Making templates: from images, from steps and from nodes. `plan` has the input, and `builder` the way in."""
