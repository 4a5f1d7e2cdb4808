"""Allocation of moves under a budget, a capacity and a limit on the number of campaigns."""
