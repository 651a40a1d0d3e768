apiVersion: v2
name: lighthouse
description: A coordination service for fault-tolerant distributed training
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.29.0-0"
