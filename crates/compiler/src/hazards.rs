//! Finds the nodes whose values fp16 or int32 may not hold.
