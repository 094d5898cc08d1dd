paths:
  .github/workflows/gpu.yml:
    ignore:
      # GitHub's reference of contexts has these two; actionlint 1.7.12 does not know them yet.
      - property "workflow_(repository|sha)" is not defined
