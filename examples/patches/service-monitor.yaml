# Has the Prometheus Operator scrape the pods. Add the labels that your Prometheus selects monitors by.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: $(TORCHCRATE_NAME)
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: $(TORCHCRATE_NAME)
      app.kubernetes.io/managed-by: torchcrate
  endpoints:
    - port: http
      path: /metrics
      interval: 15s
      # With TOKEN_SECRET=api, add:
      # authorization:
      #   credentials: {name: api, key: token}
