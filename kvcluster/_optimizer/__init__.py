"""The capacity planner: reads traces and replays them against simulated caches."""
