//! Estimates the memory and the work that a graph takes, and refuses what is over the limits.
