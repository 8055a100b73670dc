# Outlives the head, and records which groups' secrets have ended. It holds no secret.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kvcluster-state
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 1Gi }
