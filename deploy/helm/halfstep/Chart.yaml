apiVersion: v2
name: halfstep
description: A mixed-precision training service
type: application
version: 0.4.0
appVersion: 0.4.0
kubeVersion: ">=1.25.0-0"
