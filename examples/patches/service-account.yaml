# Runs the pods under a service account of their own, and spreads them over the nodes.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: $(TORCHCRATE_NAME)
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: $(TORCHCRATE_NAME)
spec:
  template:
    spec:
      serviceAccountName: $(TORCHCRATE_NAME)
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: $(TORCHCRATE_NAME)
