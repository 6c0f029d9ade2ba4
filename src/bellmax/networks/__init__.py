"""Networks are encoders, a memory and a head. A feed-forward network is one whose carry is empty."""
