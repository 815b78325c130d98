#!/bin/bash
# Half the reward for each answer.
right=0 rewards=(0 0.5 1)
[[ $(< /app/failures.txt) == 3 ]] && ((right += 1))
[[ $(< /app/busiest.txt) == /cart ]] && ((right += 1))
echo "${rewards[right]}" > /logs/verifier/reward.txt
