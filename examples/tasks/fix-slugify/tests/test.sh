#!/bin/bash
# Code that does not even run scores 0.
PYTHONPATH=/app timeout 120 python3 /tests/check.py || echo 0 > /logs/verifier/reward.txt
