"""The kernels of attention's tangents and of ALiBi's gradient (`cuda/attention/tangents/`)."""
