"""The code interpreter's kernel. These files run in the guest, on the template's own Python, and never on the host.

They are sent as a zip, so they import each other relatively, need only the standard library, and keep to Python 3.8.
"""
