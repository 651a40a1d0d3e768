apiVersion: v2
name: lighthouse
description: A coordination service for fault-tolerant distributed training
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
