//! What fp16 and int32 cannot hold, and generated inputs would not show.
