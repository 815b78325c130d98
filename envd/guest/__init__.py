"""envd itself: process 1 of the guest.

Two rules hold here. Import only at the top of a file, because the initramfs holds just what importing `main` loads.
And keep the way from a request to its reply short, because an emulator translates it afresh in every fork.
"""
