apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: treesearch
resources: [ray-cluster.yaml, api-server.yaml, network-policy.yaml]
images:
  - name: treesearch
    newName: registry.example.com/treesearch
    newTag: 0.1.0
