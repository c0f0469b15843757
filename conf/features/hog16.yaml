defaults: [hog, _self_]

orientations: 16
