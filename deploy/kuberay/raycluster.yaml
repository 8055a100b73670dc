apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: llm
spec:
  # The release in your image. KubeRay refuses authOptions without it.
  rayVersion: "2.61.0"
  # Ray does not start without a token. KubeRay makes one, in the Secret `llm`, and gives it to every Ray container.
  authOptions:
    mode: token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
      object-store-memory: "1073741824"
    template:
      spec:
        # Lets the image's user, whoever that is, write to the volume `state`.
        securityContext: { fsGroup: 100 }
        containers:
          - name: ray
            # Yours: Ray, kvcluster and your engine, the same in every group.
            image: example.com/llm:1.0
            ports:
              - { name: gcs-server, containerPort: 6379 }
              - { name: dashboard, containerPort: 8265 }
              - { name: kv-metrics, containerPort: 9479 }
              - { name: kv-publisher, containerPort: 9480 }
            lifecycle:
              postStart:
                exec:
                  # In the background, so that a mistake in the settings shows in the log and leaves Ray running.
                  command:
                    - bash
                    - -lc
                    - setsid bash /etc/kvcluster/settings/start.sh </dev/null >/proc/1/fd/1 2>&1 &
            resources:
              requests: { cpu: "2", memory: 8Gi }
              limits: { memory: 8Gi }
            volumeMounts:
              - { name: settings, mountPath: /etc/kvcluster/settings, readOnly: true }
              - { name: secret, mountPath: /etc/kvcluster/secret, readOnly: true }
              - { name: state, mountPath: /var/lib/kvcluster }
        volumes:
          - name: state
            persistentVolumeClaim: { claimName: kvcluster-state }
          - name: settings
            configMap: { name: kvcluster }
          - name: secret
            secret: { secretName: kvcluster }
  workerGroupSpecs:
    # The nodes that stay. Each has a pool, and engines here reach it through shared memory.
    - groupName: cache
      replicas: 3
      minReplicas: 3
      maxReplicas: 3
      rayStartParams:
        object-store-memory: "4294967296"
        # What tasks and actors may claim. KubeRay would offer them the pod's whole limit.
        memory: "8589934592"
      template:
        spec:
          terminationGracePeriodSeconds: 150
          containers:
            - name: ray
              image: example.com/llm:1.0
              ports:
                - { name: kv-pool, containerPort: 9481 }
              env:
                - { name: KVCLUSTER_SECRET_FILE, value: /etc/kvcluster/secret/secret }
              lifecycle:
                preStop:
                  exec:
                    command:
                      - bash
                      - -lc
                      - >-
                        KVCLUSTER_ADDRESS=kvcluster:9480,kvcluster-pools:9481
                        kvcluster drain --self --timeout 120s >/proc/1/fd/1 2>&1
              resources:
                # /dev/shm 21Gi + tasks and actors 8Gi + Ray's and kvcluster's processes 3Gi + Ray's margin 2Gi.
                requests: { cpu: "8", memory: 34Gi }
                limits: { memory: 34Gi }
              volumeMounts:
                - { name: shm, mountPath: /dev/shm }
                - { name: secret, mountPath: /etc/kvcluster/secret, readOnly: true }
          volumes:
            # The arena 16Gi + its directory and spare 1Gi + Ray's object store 4Gi.
            - name: shm
              emptyDir: { medium: Memory, sizeLimit: 21Gi }
            - name: secret
              secret: { secretName: kvcluster }
    # The nodes that come and go. They run nothing of kvcluster's, and engines here reach the pools over TCP.
    - groupName: burst
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams:
        object-store-memory: "4294967296"
        memory: "8589934592"
      template:
        spec:
          containers:
            - name: ray
              image: example.com/llm:1.0
              resources:
                requests: { cpu: "8", memory: 15Gi }
                limits: { memory: 15Gi }
