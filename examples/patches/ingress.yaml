# Opens the Service to all who reach the cluster's ingress controller, so deploy it with TOKEN_SECRET.
# Change the host, and add ingressClassName unless the cluster has a default class.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: $(TORCHCRATE_NAME)
spec:
  tls:
    - hosts:
        - $(TORCHCRATE_NAME).example.com
      secretName: $(TORCHCRATE_NAME)-tls
  rules:
    - host: $(TORCHCRATE_NAME).example.com
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: $(TORCHCRATE_NAME)
                port:
                  name: http
