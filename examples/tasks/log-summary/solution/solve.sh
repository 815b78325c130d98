#!/bin/bash
grep -c ' 5..$' /app/access.log > /app/failures.txt
cut -d ' ' -f 2 /app/access.log | sort | uniq -c | sort -rn | head -1 | grep -o '/.*' > /app/busiest.txt
