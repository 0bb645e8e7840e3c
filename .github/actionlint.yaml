self-hosted-runner:
  labels: [ipu]
