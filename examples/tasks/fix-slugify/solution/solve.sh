#!/bin/bash
sed -i 's/\[^a-z\]/[^a-z0-9]+/; s/lower())/lower()).strip("-")/' /app/slugify.py
