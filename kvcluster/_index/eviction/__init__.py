"""The order of eviction, which the manager and the simulator share.

`adaptive` learns when blocks are used again, and evicts those that earn the fewest hits for their space. `lru` is the
same policy without the learning.

`kinds` sorts blocks by how they were last used. `waits` counts, by kind and age, how long blocks wait and how often
a hit ends the wait, and `history` lets it follow blocks past their eviction. `forecast` turns the counts into a worth
for each kind and age. `lanes` keeps the blocks in order, `uses` records look-ups and writes, and `victims` evicts.
`declines` keeps the calls of one request to one decision, where a write may be declined.
"""
