apiVersion: v2
name: trireme
description: An LLM inference server, on one node or as a LeaderWorkerSet of several
type: application
version: 0.1.0
kubeVersion: ">=1.27.0-0"
