//! What a compile or a run may replace, and when.
