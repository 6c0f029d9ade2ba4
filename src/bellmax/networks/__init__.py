"""A network is encoders, a memory and a head. A feed-forward network is one whose recurrent state is empty."""
