# Ray's ports are guarded by its token alone. From other namespaces, only the API can be reached.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: treesearch
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
    - ports:
        - {port: 8642}
