# Clients outside Ray ask either of these where the managers are, and then connect to the pods.
apiVersion: v1
kind: Service
metadata:
  name: kvcluster
spec:
  selector:
    ray.io/cluster: llm
    ray.io/node-type: head
  ports:
    - { name: kv-publisher, port: 9480, targetPort: kv-publisher }
---
apiVersion: v1
kind: Service
metadata:
  name: kvcluster-pools
spec:
  clusterIP: None
  selector:
    ray.io/cluster: llm
    ray.io/group: cache
  ports:
    - { name: kv-pool, port: 9481, targetPort: kv-pool }
