"""The gVisor runtime: guests on a kernel in user space, which needs neither KVM nor root."""
