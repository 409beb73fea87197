"""Plans cases, replays them and spreads them over processes."""
