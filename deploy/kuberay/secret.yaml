# The admin secret. kvcluster refuses this value as too short; `openssl rand -hex 32` makes a good one.
apiVersion: v1
kind: Secret
metadata:
  name: kvcluster
stringData:
  secret: change-me
