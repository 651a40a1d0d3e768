# Stand-ins for the Prometheus Operator's definitions, with only the fields that the chart means to use.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: servicemonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: ServiceMonitor, plural: servicemonitors}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [selector, endpoints]
              properties:
                jobLabel: &text {type: string}
                selector:
                  type: object
                  properties:
                    matchLabels: {type: object, additionalProperties: *text}
                endpoints:
                  type: array
                  items:
                    type: object
                    properties:
                      port: *text
                      scheme: {type: string, enum: [http, https]}
                      interval: *text
                      authorization:
                        type: object
                        properties:
                          credentials: &secret-key {type: object, required: [key], properties: {name: *text, key: *text}}
                      tlsConfig:
                        type: object
                        properties:
                          serverName: *text
                          ca: {type: object, properties: {secret: *secret-key}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: prometheusrules.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: PrometheusRule, plural: prometheusrules}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [groups]
              properties:
                groups:
                  type: array
                  items: {type: object, x-kubernetes-preserve-unknown-fields: true}
