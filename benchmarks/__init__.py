"""What the host costs, beside Lightning's earlier IPU strategies and the CPU Trainer: `python -m benchmarks`."""
