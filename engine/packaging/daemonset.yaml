# One engine on each node. A pod becomes a client by mounting /run/corelane and having the
# supplemental group 7471. First store a key:
#
#   corelane keygen network.key
#   kubectl create secret generic corelane --from-file=network.key
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: corelane
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: corelane
  template:
    metadata:
      labels:
        app.kubernetes.io/name: corelane
    spec:
      # RoCE addresses belong to the node's interfaces.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: engine
          # Any image with the Debian package, libibverbs1 and ibverbs-providers installed.
          image: registry.example.com/corelane:0.1.0
          command: [corelane, run]
          env:
            - name: NODE_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.hostIP
            - name: XDG_RUNTIME_DIR
              value: /run
            - name: CORELANE_ENGINE_GROUP
              value: "7471"
            - name: CORELANE_NETWORK_LISTEN
              value: "[$(NODE_IP)]:7471"
            - name: CORELANE_NETWORK_KEY_FILE
              value: /etc/corelane/secret/network.key
            # The page has no authentication and names clients, so it stays on the node.
            - name: CORELANE_METRICS_LISTEN
              value: "127.0.0.1:7472"
            - name: CORELANE_LOG
              value: info,json
          ports:
            - name: engine
              containerPort: 7471
          readinessProbe:
            exec:
              command: [corelane, stat]
            timeoutSeconds: 5
          resources:
            # Whole CPUs, with requests equal to limits, let the static CPU manager set them aside.
            limits:
              cpu: "2"
              memory: 2Gi
              # The name under which the cluster's device plugin offers its NICs:
              # rdma/hca: 1
          securityContext:
            runAsGroup: 7471
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [IPC_LOCK]
          volumeMounts:
            - name: socket
              mountPath: /run/corelane
            - name: key
              mountPath: /etc/corelane/secret
              readOnly: true
      volumes:
        - name: socket
          hostPath:
            path: /run/corelane
            type: DirectoryOrCreate
        - name: key
          secret:
            secretName: corelane
            defaultMode: 0400
