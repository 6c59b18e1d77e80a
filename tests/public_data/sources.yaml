# Public files that tests read, each from one commit on GitHub. fetch.py downloads them; never commit a copy.
version: 1
sources:
  - repository: GoogleCloudPlatform/compute-class-api
    commit: 8067eaeb319407121f5559b07319f5fda7b6725d
    licence: Apache-2.0
    files:
      crds/cloud.google.com_computeclasses.yaml:
        path: cloud.google.com_computeclasses.yaml
        sha256: 47a6de9650e9f41056a9cd190cd3dc1d1be2401809b421f42b42d5083fbb1aef
  - repository: kubernetes/autoscaler
    commit: 55c37cd5eb550756c5ccc5a89e9068d77797e575
    licence: Apache-2.0
    files:
      crds/autoscaling.x-k8s.io_capacityquotas.yaml:
        path: cluster-autoscaler/apis/config/crd/autoscaling.x-k8s.io_capacityquotas.yaml
        sha256: 2b1d4427e8e2c6dcb8c2a72f23bea6e07c86d6f889b9684b6c65ca6a3fda95da
  - repository: aws/karpenter-provider-aws
    commit: 1d927085dd81a9df9301e613f371dac5b4d16bfe
    licence: Apache-2.0
    files:
      crds/karpenter.sh_nodepools.yaml:
        path: pkg/apis/crds/karpenter.sh_nodepools.yaml
        sha256: ff2b3e88a9b8f5331ac8f61930f4f7d4169d6ab9c926224ea5eec326843b8c84
      crds/karpenter.sh_nodeclaims.yaml:
        path: pkg/apis/crds/karpenter.sh_nodeclaims.yaml
        sha256: 16ddf22aa9a08d2536ebd1255a823cae53daa4ae39aae940714202b5705fb93e
      crds/karpenter.k8s.aws_ec2nodeclasses.yaml:
        path: pkg/apis/crds/karpenter.k8s.aws_ec2nodeclasses.yaml
        sha256: 38d34b9c6a18cd60c87502af06bc6008408a00908384fb2d28c33ee8a68b7d48
      manifests/np-aws-min-values.yaml:
        path: examples/v1/min-values-multiple-keys.yaml
        sha256: 12d5b73a69647496f360f662ac8040233935b7b32c83c01527a03ca2f3156a3e
  - repository: ray-project/kuberay
    commit: feeaf72facab4881ba2b179248bb67315634e229
    licence: Apache-2.0
    files:
      crds/ray.io_rayservices.yaml:
        path: ray-operator/config/crd/bases/ray.io_rayservices.yaml
        sha256: 0a8fc325e6e22b9231c1f282b309555e2ecf94227ca20a03df3d1d9a403907ab
      crds/ray.io_rayclusters.yaml:
        path: ray-operator/config/crd/bases/ray.io_rayclusters.yaml
        sha256: c44704442eef0c6721ad40c1d66782c8bd3fdab9d3344306a5820910a679baa1
  - repository: kedacore/keda
    commit: 8b4f083ca8c8c2baf8477e322bd4d16ac4dfa09a
    licence: Apache-2.0
    files:
      crds/keda.sh_scaledobjects.yaml:
        path: config/crd/bases/keda.sh_scaledobjects.yaml
        sha256: 207afc4ca44fd9e3f4bbfb1c8fae08f3a365e098a52714fe8eb672bbd239cbcd
  - repository: kubernetes-sigs/kueue
    commit: ff69552e79ad21652c36caa97038382e55625cf7
    licence: Apache-2.0
    files:
      crds/kueue.x-k8s.io_resourceflavors.yaml:
        path: config/components/crd/bases/kueue.x-k8s.io_resourceflavors.yaml
        sha256: 0241c2dbade80718dbc771a6603b3b6f20d9f7a80a3da3f0d0ffe477c0f0283c
      crds/kueue.x-k8s.io_clusterqueues.yaml:
        path: config/components/crd/bases/kueue.x-k8s.io_clusterqueues.yaml
        sha256: e0a5fc9b370c70f3d993d4f599865817338ecf94187b30b15b12ff33c579bd55
      crds/kueue.x-k8s.io_localqueues.yaml:
        path: config/components/crd/bases/kueue.x-k8s.io_localqueues.yaml
        sha256: dd10ef8d3578e7212fa52763549e7b6be0949793a5b924495fcd293330109fed
  - repository: prometheus-operator/prometheus-operator
    commit: 6adcebc5076c34f4f55f8f5f7b1e528929373ac7
    licence: Apache-2.0
    files:
      crds/monitoring.coreos.com_podmonitors.yaml:
        path: example/prometheus-operator-crd/monitoring.coreos.com_podmonitors.yaml
        sha256: 45a93443daa687d3654f7e9631909ff7edcdf3ec09c5e60251b74aa2722aee5d
      crds/monitoring.coreos.com_prometheusrules.yaml:
        path: example/prometheus-operator-crd/monitoring.coreos.com_prometheusrules.yaml
        sha256: 78be98554b9c8506ab2b4f4feb91c5f3a56e536a0a510f3a8e876a459970d56d
  - repository: GoogleCloudPlatform/prometheus-engine
    commit: 2ffde4ec7b7e4ca1da4e32f36b692945b78a60e4
    licence: Apache-2.0
    files:
      crds/monitoring.googleapis.com_podmonitorings.yaml:
        path: charts/operator/crds/monitoring.googleapis.com_podmonitorings.yaml
        sha256: e14f6b033dae70890e27d69943dc1b6c0874ad0db73425483e2e4a65597d2e19
  - repository: GoogleCloudPlatform/accelerated-platforms
    commit: 9320f3b27aa0998e9607829ad6e9695d3514a8ef
    licence: Apache-2.0
    files:
      manifests/cc-google-h100-x8.yaml:
        path: platforms/gke/base/core/custom_compute_class/templates/manifests/gpu/h100-80gb/custom-compute-gpu-h100-80gb-high-x8.yaml
        sha256: 18ce5e0721b12fbe613807ca70238aaa7873608ef4bbdcc0cce926689a01088c
      manifests/cc-google-h100-x1.yaml:
        path: platforms/gke/base/core/custom_compute_class/templates/manifests/gpu/h100-80gb/custom-compute-gpu-h100-80gb-high-x1.yaml
        sha256: bf8b8f89dadfdc2383b70196e59ea4b0452af89470d195577599642e7cb79cb2
  - repository: google/skills
    commit: 1af77752950126ae12dec176a0a3b27a16b7f5f7
    licence: Apache-2.0
    files:
      manifests/cc-google-g4-inference.yaml:
        path: skills/cloud/gke-compute-classes/assets/genai-inference-g4-compute-class.yaml
        sha256: c8bcea674020a3954d617b96285ec5dd032305b04d809febd805e2e7bb52adf9
      manifests/cc-google-balanced-reserved.yaml:
        path: skills/cloud/gke-compute-classes/assets/balanced-reserved-zonal-compute-class.yaml
        sha256: 2219cd3d466d12cae643fac2450321bf14f9531712bbebf71335013c285d9664
  - repository: vszal/gke-custom-compute-class-examples
    commit: 71c9bb1c5f416724eb202f45f5683570d2ef70eb
    licence: MIT
    files:
      manifests/cc-vszal-accelerator.yaml:
        path: gpu-accelerator/accelerator-class.yaml
        sha256: 45a596003676356021628a5f86651cfae296d685503ec60e1cb1ee129865a54c
      manifests/cc-vszal-static-pools.yaml:
        path: static-node-pools/static-pools-class.yaml
        sha256: 3bfb51379a3f3fd620f6c10258802a3e6ab931f501eaf3035fb8c8dbc9b47b89
  - repository: brtkwr/gkecc
    commit: 8697720af5c010040281776687ba65de268383a8
    licence: MIT
    files:
      manifests/cc-brtkwr-cost-order.yaml:
        path: compute-class.yaml
        sha256: 9a911f2e9a3b68dafbe914fe73c4ac85ded5ac4249816b42cc60c36b4fb6dfea
  - repository: Smana/cloud-native-ref
    commit: a7dd5d556c3f27f36661dcf96018a5fb79719fd8
    licence: Apache-2.0
    files:
      manifests/np-smana-gpu-l4.yaml:
        path: infrastructure/base/karpenter-nodepools-gpu/gpu-l4-nodepool.yaml
        sha256: f83e708658eb6d4c56312735a95ad04ee28d9f2a6fda8b49569a2ce9636b6d6b
  - repository: aws-samples/karpenter-blueprints
    commit: 529b88cffd24e9f2b1be1dd73dc73d16faf96085
    licence: MIT-0
    files:
      manifests/np-blueprints-od-spot.yaml:
        path: blueprints/od-spot-split/od-spot.yaml
        sha256: 4d5728af5950c07b08e582de3b331e6e8e930fd21488d4cc6fd569f0ddf3bf9a
      manifests/np-blueprints-static.yaml:
        path: blueprints/static-nodepool/static-nodepool.yaml
        sha256: c99bbd7e7bb636b45a948b31c6110fb7d902c019cec73f6248061cdc382fdb8b
  - repository: aws-samples/eks-workshop-v2
    commit: bb1b30007ba61a406d5efc18e48dff87ea879a36
    licence: Apache-2.0
    files:
      manifests/np-workshop-neuron.yaml:
        path: manifests/modules/aiml/chatbot/nodepool.yaml
        sha256: 31493b98dae35534f8cef99e200268e9adea2b5f9f46d6bdefc119983e9048ed
  - repository: Azure/karpenter-provider-azure
    commit: 352646f599290c3a6d2f9710fb535a7b288f88ed
    licence: Apache-2.0
    files:
      manifests/np-azure-v1beta1.yaml:
        path: examples/v1beta1/general-purpose.yaml
        sha256: 6323cec46bdb25dd63cc005fff6aad1868be27a57760713f363b9e21ae8d674d
  - repository: devfloor9/ai-on-eks
    commit: 2a052eb84148e3167630dea2ab1ac39773e50880
    licence: Apache-2.0
    files:
      manifests/np-ai-on-eks-auto-gpu.yaml:
        path: infra/base/terraform/karpenter-resources/auto-mode/gpu.yaml
        sha256: 11c2c0a6a3fbf92e2740221501742d1651a2e499a589bd229abef40e8f4b3dd5
  - repository: Azure/AzurePublicDataset
    commit: b469a113cedca53ddc3bdea71a143dc4b7d8700c
    licence: CC-BY-4.0
    credit: Microsoft Azure; Patel et al., Splitwise, ISCA 2024
    files:
      traces/requests/AzureLLMInferenceTrace_conv.csv:
        path: data/AzureLLMInferenceTrace_conv.csv
        sha256: 2f1e5b666d4e3055fdbba98598ce2ec307767b9064e03e2fa46676dbcc7d0bf8
  - repository: kvcache-ai/Mooncake
    commit: 3b5a594133958449a1feaf1c9e0fc1b553e34a28
    licence: Apache-2.0
    credit: Qin et al., Mooncake, FAST 2025
    files:
      traces/requests/mooncake_conversation_trace.jsonl:
        path: FAST25-release/traces/conversation_trace.jsonl
        sha256: b8cbb061a85206d729d91cdc2981f43c9e0d99209dce588d3af5f7934408b9df
  - repository: skypilot-org/spot-traces
    commit: 221da1ab9bdfe7966da296265d7694d52dc0c5a6
    licence: none stated
    credit: Wu et al., Can't Be Late, NSDI 2024
    files:
      traces/availability/aws-04-22-2023/us-east-1c_v100_1.json:
        path: preemption/1-node/aws-04-22-2023/us-east-1c_v100_1.json
        sha256: 8405520cdc1f8327997709972c7fb7df63e28d320416223a65f94bc7115bb8c9
      traces/availability/aws-04-22-2023/us-east-1f_v100_1.json:
        path: preemption/1-node/aws-04-22-2023/us-east-1f_v100_1.json
        sha256: 05dd39a548ed2714d23c19188b5385051547cd3650d3327c2bee90be92893dbc
      traces/availability/aws-04-22-2023/us-west-2b_v100_1.json:
        path: preemption/1-node/aws-04-22-2023/us-west-2b_v100_1.json
        sha256: 6e9b7f7fec8be121ce94cc0e0e9d9a14dd57a5dcf6911388f49641f47a2bb064
      traces/availability/aws-04-22-2023/us-west-2c_v100_1.json:
        path: preemption/1-node/aws-04-22-2023/us-west-2c_v100_1.json
        sha256: 68ddceb31103227f62ec2ef3e8459e47810eb42b573a7b8e6d501885e073cd63
  - repository: MaoZiming/spothedge_ae
    commit: df02263c3c24e598bed93486b79feafdac49bf20
    licence: none stated
    credit: Mao et al., SkyServe, EuroSys 2025
    files:
      traces/availability/gcp-a100/asia-northeast1-a_a100_40gb_8.json:
        path: data/GCP1/asia-northeast1-a_a100_40gb_8.json
        sha256: e8a7da01b77f5d0e5da642031000973b0aa7824774e23567565b8584a36d0d2b
      traces/availability/gcp-a100/europe-west4-a_a100_40gb_8.json:
        path: data/GCP1/europe-west4-a_a100_40gb_8.json
        sha256: a4ff8c5182fa2be8e29c03fc891a8db60a7ec89f60c20535100608ee3661885a
      traces/availability/gcp-a100/us-central1-a_a100_40gb_8.json:
        path: data/GCP1/us-central1-a_a100_40gb_8.json
        sha256: 3c4244f8b9bf999a763881d501b3a96bdd3eb2530e2006726e56b0d6b01f84d0
      traces/availability/gcp-a100/us-central1-b_a100_40gb_8.json:
        path: data/GCP1/us-central1-b_a100_40gb_8.json
        sha256: 2b64a9f89ba584ee50ff056066355640018560ff5f67fa567acea8b84abfc2e8
      traces/availability/gcp-a100/us-east1-b_a100_40gb_8.json:
        path: data/GCP1/us-east1-b_a100_40gb_8.json
        sha256: bbc7d3d3078652640fa3b4f089fea4423b3c4418689ae8f50d658e66763f8e37
      traces/availability/gcp-a100/us-west1-b_a100_40gb_8.json:
        path: data/GCP1/us-west1-b_a100_40gb_8.json
        sha256: 4fff137e9385fa759dbdcec2df00b2e1f72d55e4c611e13cf8e761088a0ac755
  - repository: PolyAI-LDN/task-specific-datasets
    commit: 57ec275d8078af65b7731c2a98be812d844a6d6b
    licence: CC-BY-4.0
    credit: Casanueva et al. (PolyAI), Efficient Intent Detection with Dual Sentence Encoders, 2020
    files:
      questions/banking77_train.csv:
        path: banking_data/train.csv
        sha256: b06e26ac675513959a63135f11b94ea7786ed02da65db93a5650d8838cbc664b
      questions/banking77_test.csv:
        path: banking_data/test.csv
        sha256: d12d6e3bc4c3103966ae786dc435913c0c563dfa328f5a3646d0e62cfeeb474d
